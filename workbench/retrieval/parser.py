"""Parsing of English captions into text graphs with spaCy, and the cache of the results."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.common.cache import CacheDirectory
from workbench.common.errors import WorkbenchError
from workbench.common.files import get_cache_root, read_json, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.progress import create_progress_bar
from workbench.data.vocabulary import Vocabulary, normalize_spelling
from workbench.retrieval import install
from workbench.retrieval.entities import get_lemma
from workbench.retrieval.grammar import extract_text_graph, insert_omitted_words
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.word_classes import COLOR_WORDS, SYNONYMS, parse_word_set

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

GRAMMAR_VERSION = 3  # increment it when the grammar changes, to invalidate cached parses
MAX_WORDS = 200  # of one caption or query
# spaCy splits words at punctuation, in more than linear time, and the grammar recurses on tokens.
MAX_TOKENS = 2 * MAX_WORDS
MAX_CHARACTERS = 50 * MAX_WORDS
SENTENCE_OPENERS = parse_word_set(
    "a an the there this these that some several many one two three four five he she they it "
    "his her someone"
)
_COLOR = f"(?:(?:light|dark|bright) )?(?:{'|'.join(sorted(COLOR_WORDS))})"
REWRITES = [
    # Drop all but the last color of "red, white and blue", which would be coordinated as nouns.
    (re.compile(rf"\b{_COLOR}(?: ?, ?| )(?:and |& )?(?={_COLOR} ?[ ,])"), ""),
    (re.compile(r"\bw/ ?(?!o)"), "with "),
    (re.compile(r"\b(on|in|around|of|with|over|under|from) it ?'s\b"), r"\1 its"),
]
logger = logging.getLogger("workbench")


@cache
def load_pipeline() -> "Language":
    """Load spaCy's English pipeline once, or raise `WorkbenchError` if it is not installed."""
    if not install.is_pipeline_installed():
        raise WorkbenchError(install.MISSING_PIPELINE_MESSAGE)
    import spacy  # slow to import, and not needed for cached parses

    return spacy.load(install.PIPELINE_NAME, exclude=["ner"])


def _normalize_caption(caption: str) -> str:
    """Rewrite `caption` as a complete sentence, and check its length.

    The pipeline was trained on sentences, and makes more errors on "man rides horse".
    """
    printable = re.sub(r"[\x00-\x1f\u200b\ufeff\ud800-\udfff]", " ", caption)
    words = printable.lower().strip(" .").split()
    text = " ".join(words)
    for count, limit, unit in (
        (len(words), MAX_WORDS, "words"),
        (len(text), MAX_CHARACTERS, "characters"),
        (len(re.findall(r"[^\W_]+|\S", text)), MAX_TOKENS, "words and punctuation marks"),
    ):
        if count > limit:
            raise WorkbenchError(f"{caption[:40]!r}... is longer than the limit of {limit} {unit}.")
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    if words and words[0] not in SENTENCE_OPENERS:
        text = f"the {text}"
    return f"{text.capitalize()}."


def _build_graph(doc: "Doc") -> TextGraph:
    text = insert_omitted_words(doc)
    return extract_text_graph(doc if text == doc.text else load_pipeline()(text))


def parse_caption(sentence: str) -> TextGraph:
    """Extract the lemmatized entities and relations, such as ("man", "sit on", "bench")."""
    return _build_graph(load_pipeline()(_normalize_caption(sentence)))


def parse_captions(sentences: Sequence[str]) -> dict[str, TextGraph]:
    """Return the graph of each distinct sentence. The result is cached on disk."""
    unique_sentences = sorted(set(sentences))
    cache_directory = CacheDirectory(get_cache_root() / "captions", ".checked.json")
    key = compute_fingerprint(GRAMMAR_VERSION, unique_sentences)
    graphs = cache_directory.read_entry(key, _read_cached_graphs)
    if graphs is not None:
        return graphs
    if (path := cache_directory.get_path(key)).exists():
        logger.warning("Parsing the captions again: %s is damaged.", path)
    docs = load_pipeline().pipe(map(_normalize_caption, unique_sentences))
    docs = create_progress_bar(docs, "Parsing captions", total=len(unique_sentences))
    graphs = dict(zip(unique_sentences, map(_build_graph, docs), strict=True))
    with cache_directory.write_entry(key) as temporary_path:
        write_json(temporary_path, (compute_fingerprint(graphs), graphs))
    return graphs


def _read_cached_graphs(path: Path) -> dict[str, TextGraph]:
    checksum, graphs = read_json(path, tuple[str, dict[str, TextGraph]])
    if checksum != compute_fingerprint(graphs):
        raise WorkbenchError(f"{path} does not match its checksum.")
    return graphs


def lemmatize_vocabulary(vocabulary: Vocabulary) -> Vocabulary:
    """Lemmatize a dataset's names as `parse_caption` does: "sitting on a" becomes "sit on"."""
    return Vocabulary(
        tuple(_lemmatize_class(name) for name in vocabulary.classes),
        tuple(_lemmatize_predicate(name) for name in vocabulary.predicates),
    )


def _lemmatize_class(name: str) -> str:
    words = normalize_spelling(name).split()
    if words:
        words[-1] = _lemmatize_word(words[-1], "NOUN")
    return " ".join(words)


def _lemmatize_predicate(name: str) -> str:
    words = normalize_spelling(name).split()
    words = [word for word in words if word not in ("a", "an", "the", "is", "be")] or words
    if words:
        words[0] = _lemmatize_word(words[0], "VERB")
    lemma = " ".join(words)
    return SYNONYMS.get(lemma, lemma)


def _lemmatize_word(word: str, part_of_speech: str) -> str:
    if not word.endswith(("s", "ing", "ed")) or word.endswith(("ss", "us")):
        return word
    pipeline = load_pipeline()
    from spacy.tokens import Doc

    doc = Doc(pipeline.vocab, [word], pos=[part_of_speech])
    return get_lemma(pipeline.get_pipe("lemmatizer")(doc)[0])
