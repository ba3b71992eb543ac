"""The closed word classes that the caption grammar tests for.

Increment `GRAMMAR_VERSION` in `parser.py` when a change here alters any output.
"""


def parse_word_set(text: str) -> frozenset[str]:
    """Split `text` at whitespace."""
    return frozenset(text.split())


NOUNS_BY_PRONOUN = {
    "he": "man",
    "him": "man",
    "she": "woman",
    "they": "people",
    "someone": "person",
}
# In "on top of a table", "top" is part of the predicate.
LOCATIVE_NOUNS = parse_word_set(
    "top side front back middle bottom edge end center centre left right corner"
)
# In "a group of people", the entity is "people".
QUANTIFIER_NOUNS = parse_word_set(
    "group bunch couple pair lot piece slice set row herd flock kind type number part section "
    "patch bit variety assortment picture photo image view closeup shot one some two body "
    "cluster clump pile stack collection line area amount wedge half stream sheet loaf series "
    "bundle crowd handful array selection strand chunk sort game portion expanse bouquet layer tuft"
)
# "a plate of food" is (food, on, plate), and not (food, have, plate).
CONTAINER_PREPOSITIONS = {
    **dict.fromkeys(parse_word_set("plate tray dish"), "on"),
    **dict.fromkeys(parse_word_set("bowl cup glass bottle box bag basket vase"), "in"),
    **dict.fromkeys(parse_word_set("jar can pot pan field"), "in"),
}
# Attributes that the tagger mistakes for the first word of a compound noun.
ATTRIBUTE_WORDS = parse_word_set(
    "red orange yellow green blue purple pink brown black white gray grey silver gold tan beige "
    "metal wood wooden brick stone glass plastic leather steel concrete cement paper iron wire "
    "dirt tile chrome tin fur ceramic porcelain marble granite denim cloth velvet baby adult "
    "front back side top rear left right square round plaid color male female straw "
    "rock sand gravel rubber wicker cardboard aluminum brass copper navy cream toy"
)
BODY_PARTS = parse_word_set(
    "hand head arm leg foot feet face mouth eye ear nose neck hair finger shoulder knee wrist lap "
    "tail trunk paw wing tongue beak waist hip chest beard mustache goatee"
)
COLOR_WORDS = parse_word_set(
    "red orange yellow green blue purple pink brown black white gray grey silver gold tan beige"
)
# Compound nouns in which the tagger takes a word for an adjective.
FIXED_COMPOUNDS = frozenset(
    ["hot dog", "fire hydrant", "remote control", "potted plant", "teddy bear", "trash can"]
)
# The subject of these verbs is a person or an animal, wherever the parser attached them.
ANIMATE_VERBS = parse_word_set(
    "wear hold look watch walk talk ride play eat carry throw swing smile run read push catch hit "
    "ski surf jump cross use drink"
)
# Nouns, and first words of compound nouns, that look like present participles.
ING_NOUNS = parse_word_set(
    "building ceiling railing clothing painting writing lettering drawing awning fencing siding "
    "frosting icing topping filling dressing stuffing opening covering lighting flooring molding "
    "netting bedding marking crossing landing setting housing roofing paneling shelving seating "
    "wiring piping carving scaffolding earring string spring thing something swing sling pudding "
    "dumpling duckling morning evening wedding dining living parking cutting serving shopping"
)
SYNONYMS = {
    **dict.fromkeys(["below", "beneath", "underneath"], "under"),
    "infront of": "in front of",
    "at bottom of": "on bottom of",
    "atop": "on top of",
    "at edge of": "on edge of",
    "in middle of": "on middle of",
    "inside of": "inside",
    "outside of": "outside",
    "off of": "off",
    "in between": "between",
    "upon": "on",
    "onto": "on",
    "within": "inside",
    "on front of": "in front of",
    "at top of": "on top of",
    "along side of": "on side of",
    "in center of": "on middle of",
    "full of": "fill with",
    "dress in": "wear",
    **{f"{word} left of": "at the left of" for word in ("to", "on", "at")},
    **{f"{word} right of": "on the right side of" for word in ("to", "on", "at")},
}
# Passives that introduce their agent with a preposition other than "by".
AGENTIVE_PASSIVES = ("cover in", "cover with", "surround with")
STATIVE_VERBS = parse_word_set("park seat locate place")  # "parked by a tree" has no agent
LIGHT_VERBS = parse_word_set("be see show picture")  # "a hill is seen behind a lake"
# Adverbs and adjectives that start a complex preposition, such as "next to".
PREPOSITION_PREFIXES = parse_word_set("next close out inside outside full off")
LEMMA_CORRECTIONS = {"swinge": "swing", "leaves": "leaf", "clothes": "clothes"}
