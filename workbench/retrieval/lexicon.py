"""Lexical relations between the English names of common objects and predicates.

The tables are model-labelled. They cover the classes and predicates of COCO, VG150 and VRD, and
the words that captions use for them. All entries are lemmas.
"""


def _parse_groups(text: str) -> list[list[str]]:
    """Split `text` into groups at semicolons, and each group into phrases at commas."""
    return [[" ".join(phrase.split()) for phrase in group.split(",")] for group in text.split(";")]


def _parse_synonyms(text: str) -> dict[str, str]:
    """Map each phrase of a group to the group's first phrase."""
    return {phrase: group[0] for group in _parse_groups(text) for phrase in group}


def _parse_hypernyms(text: str) -> dict[str, str]:
    """Map each phrase of a group to the group's first phrase, which is more general."""
    return {phrase: group[0] for group in _parse_groups(text) for phrase in group[1:]}


# The keys and values of the other tables are the first phrases of these groups.
NOUN_SYNONYMS = _parse_synonyms("""
    person, people, human, individual; man, men, guy, gentleman, dude, male;
    woman, women, lady, female; child, children, kid, youngster; baby, infant, toddler;
    bicycle, bike; motorcycle, motorbike; airplane, plane, aeroplane, aircraft, jet, airliner;
    car, automobile, auto; truck, lorry; taxi, cab; boat, ship; couch, sofa; road, street;
    television, tv; phone, telephone, cell phone, mobile phone, smartphone; monitor, screen;
    refrigerator, fridge; donut, doughnut; remote, remote control; racket, racquet; cup, mug;
    handbag, purse; backpack, rucksack; suitcase, luggage; tie, necktie; pant, trouser;
    sidewalk, pavement; rock, stone; bush, shrub; sea, ocean; picture, photo, photograph;
    trash can, garbage can, bin; traffic light, stoplight, traffic signal; tire, tyre;
    hair dryer, hair drier; potted plant, houseplant; rug, carpet; cow, cattle; stove, oven;
    pole, post; coat, jacket; pillow, cushion; cabinet, cupboard; store, shop; rabbit, bunny;
    foot, feet; tooth, teeth; cart, wagon; lamp, light
""")
NOUN_HYPERNYMS = _parse_hypernyms("""
    person, man, woman, child, adult, teenager, player, skier, surfer, skater, skateboarder,
    snowboarder, rider, cyclist, biker, driver, pedestrian, passenger, worker, chef, farmer,
    officer, policeman, vendor, soldier,
    student, spectator, tourist, athlete, umpire;
    child, boy, girl, baby; player, batter, catcher, pitcher; man, father; woman, mother;
    animal, dog, cat, horse, cow, sheep, goat, elephant, bear, zebra, giraffe, bird, rabbit;
    dog, puppy; cat, kitten; horse, pony, foal; cow, bull, calf, ox; sheep, lamb, ram;
    bird, duck, goose, seagull, pigeon, parrot, sparrow, swan;
    vehicle, car, truck, bus, van, motorcycle, bicycle, train; car, taxi, sedan, suv, jeep;
    truck, pickup; motorcycle, scooter, moped; train, locomotive, tram;
    boat, sailboat, canoe, kayak, yacht, ferry;
    furniture, chair, couch, bed, table, bench, cabinet; table, desk, dining table;
    chair, armchair, stool; computer, laptop; bag, handbag, backpack, suitcase;
    ball, sports ball, football, baseball, basketball, volleyball, soccer ball, tennis ball;
    board, surfboard, skateboard, snowboard; building, house, tower, barn, church, store;
    food, fruit, vegetable, pizza, sandwich, cake, donut, hot dog, bread; cake, cupcake;
    fruit, banana, apple, orange; vegetable, broccoli, carrot; sandwich, burger, hamburger;
    clothes, shirt, coat, pant, short, dress, skirt, hat, shoe, suit, helmet, sweater, uniform,
    wetsuit, vest, glove, outfit, scarf, apron, sock, bikini, sunglass, goggle, tie;
    shirt, t-shirt, jersey, blouse, sweatshirt, hoodie; pant, jean;
    hat, cap; shoe, sneaker, boot, sandal; plant, bush, flower, potted plant; tree, palm, pine;
    water, sea, lake, river, pond; sign, stop sign; road, highway
""")
PREDICATE_SYNONYMS = _parse_synonyms("""
    on, on top of, atop, upon; in, inside, within; above, over; under, below, beneath, underneath;
    near, next to, beside, by, close to, alongside, adjacent to; behind, in back of, on back of;
    have, with; of, belong to, part of; left of, on left of, to left of, at left of, at the left of;
    right of, on right of, to right of, at right of, on the right side of;
    lie, lay, recline; sit, seat;
    hold, grip, grasp, clutch; look, watch, stare, gaze; throw, toss; hit, strike; cut, slice, chop;
    eat, bite; drink, sip; jump, leap; talk, speak, chat; pull, tow, drag; attach, fasten, connect;
    skateboard, skate; wear, dress in; walk, stroll
""")
PREDICATE_HYPERNYMS = _parse_hypernyms("""
    on, ride, sit, stand, lie, cover; have, wear, hold, contain; hold, carry, swing;
    ride, drive, surf, ski, skateboard, snowboard; look, read; eat, graze; use, work, talk;
    near, behind, in front of, left of, right of, lead
""")
# (a, key, b) states the same as (b, value, a).
PREDICATE_INVERSES = {
    predicate: inverse
    for pair in _parse_groups(
        "above, under; behind, in front of; left of, right of; have, of; in, contain; near, near"
    )
    for predicate, inverse in (pair, pair[::-1])
}
PREPOSITIONS = frozenset(
    _parse_groups("""
    about, above, across, against, along, among, around, at, behind, below, beside, between, by,
    down, for, from, in, inside, into, near, next, of, off, on, out, outside, over, through, to,
    toward, towards, under, up, with
""")[0]
)
