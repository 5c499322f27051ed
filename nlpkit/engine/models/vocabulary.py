"""Choose a run's tokenizer, and say which of the backbone's embeddings each token starts from."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from nlpkit.core.backbone import Backbone
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.registry import registry
from nlpkit.core.task import Task
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.engine.models.terms import new_tokens
from nlpkit.engine.settings import TrainingSettings

logger = logging.getLogger(__name__)

Texts = Callable[[], Iterable[str]]

WRITING = ("source-to-target", "infilling")
_SHARED_ROLES = ("pad", "start", "end", "mask")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    loader: str
    """The name of the registered tokenizer that loads the saved files."""
    choice: str
    """The `tokenizer` setting, with its default filled in."""
    added: list[str]
    carried: dict[str, int]
    """How many tokens start from each kind of origin. Empty if the vocabulary is unchanged."""


def unknown_characters(tokenizer: Tokenizer, texts: Iterable[str]) -> tuple[Counter[str], float]:
    """The characters that the tokenizer can't represent, and their share of all characters."""
    counts = Counter(chain.from_iterable(texts))
    characters = [character for character in counts if character.isprintable()]
    ids = zip(characters, tokenizer.encode(characters), strict=True)
    unknown = Counter({c: counts[c] for c, found in ids if tokenizer.special.get("unk") in found})
    return unknown, unknown.total() / max(1, counts.total())


def fit_vocabulary(
    stored: StoredModel, task: type[Task], recipe: TrainingSettings, texts: Texts
) -> Vocabulary:
    base = stored.tokenizer()
    choice = recipe.tokenizer or _default(stored, task, base)
    roles, size = list[str](), len(base)
    if registry().has("tokenizer", choice):
        tokenizer = registry().load("tokenizer", choice).fit(base, texts())
        loader = stored.tokenizer_name if tokenizer is base else choice
    else:
        other = tokenizer_model(choice)
        tokenizer, loader = other.tokenizer(), other.tokenizer_name
        roles += [role for role in _SHARED_ROLES if role in base.special]

    roles = [*task.special_tokens_for(tokenizer), *roles]
    kept, own_tokens = tokenizer is base, _wanted_tokens(stored, tokenizer, recipe, texts)
    spelled = {text.strip() for text in tokenizer.spellings()} if own_tokens else set()
    tokens = [token for token in own_tokens if token not in spelled]
    roles = [role for role in dict.fromkeys(roles) if role not in tokenizer.special]
    if tokens or roles:
        tokenizer.add(tokens, roles)
    if kept and len(tokenizer) > size:
        base = stored.tokenizer()
    rows = stored.config.get("vocab_size", len(base))
    check_size(base, rows)
    if kept and len(tokenizer) == size <= rows:
        return Vocabulary(tokenizer, loader, choice, own_tokens, {})

    origins = [[n] for n in range(size)] if kept else list(tokenizer.origins or [])
    origins += _origins_by_text(tokenizer, base, len(origins))
    unknown = base.special_id("unk", "end")
    tokenizer.origins = [[i if i < rows else unknown for i in ids] for ids in origins]
    carried = _count_origins(tokenizer, base)
    logger.info(
        "Vocabulary: of %d tokens, %d keep the backbone's embeddings, %d start from its pieces, "
        "and %d are unknown to it.",
        len(tokenizer),
        *carried.values(),
    )
    return Vocabulary(tokenizer, loader, choice, own_tokens, carried)


def _wanted_tokens(
    stored: StoredModel, tokenizer: Tokenizer, recipe: TrainingSettings, texts: Texts
) -> list[str]:
    if invisible := [token for token in recipe.tokens if not token.isprintable()]:
        raise NlpkitError(f"The token {invisible[0]!a} has an invisible character. Remove it.")
    can_add = type(tokenizer).add is not Tokenizer.add
    # Keep the tokens that an earlier run added, because it has trained their embeddings.
    earlier = stored.run.get("added_tokens", []) if stored.run and can_add else []
    found = new_tokens(tokenizer, texts, recipe.new_tokens, recipe.new_terms)
    return list(dict.fromkeys([*recipe.tokens, *earlier, *found]))


def check_size(tokenizer: Tokenizer, rows: int) -> None:
    """Some published models leave out the rows of special tokens that they never use."""
    if set(range(rows, len(tokenizer))) - tokenizer.special_ids:
        raise NlpkitError(
            "The tokenizer has more tokens than the model's vocab_size. "
            "Check that both come from the same model."
        )


def _default(stored: StoredModel, task: type[Task], own: Tokenizer) -> str:
    name = task.default_tokenizer(stored.family)
    if own.chat_template or stored.config.get("model_type") in registry().data["own_vocabulary"]:
        return Backbone.tokenizer_name
    replacements = registry().data["default_tokenizers"].get(name, {})
    return str(replacements.get("writing" if task.needs in WRITING else "reading", name))


def tokenizer_model(name: str) -> StoredModel:
    """The model that a --tokenizer names, when it isn't the name of a registered tokenizer."""
    try:
        return StoredModel(name)
    except NlpkitError as error:
        if re.search(r"[/\\:]", name) or name in registry().data["backbones"]:
            raise
        names = (entry.name for entry in registry().entries("tokenizer"))
        unknown = unknown_name("tokenizer", name, names)
        raise NlpkitError(f"{unknown} Or give a model's name or folder.") from error


def _origins_by_text(new: Tokenizer, old: Tokenizer, first: int) -> list[Sequence[int]]:
    """Match each id from `first` on to the old token of its text or role, or else to its pieces."""
    if first == len(new):
        return []
    old_spellings, spellings = old.spellings(), new.spellings()[first:]
    by_text = {text: i for i, text in reversed(list(enumerate(old_spellings))) if text}
    roles = {i: role for role, i in new.special.items()}
    unknown = old.special_id("unk", "end")
    origins: list[Sequence[int]] = []
    encoded = old.encode([text.strip() for text in spellings])
    for token_id, (text, pieces) in enumerate(zip(spellings, encoded, strict=True), first):
        if token_id in roles:
            similar = "mask" if roles[token_id] in ("gap", "query", "noise") else "end"
            origin = old.special_id(roles[token_id], similar, "end")
            origins.append([origin] * (1 if roles[token_id] in old.special else 2))
        elif text in by_text:
            origins.append([by_text[text]])
        else:
            pieces = [i for i in pieces if old_spellings[i] != " "] or [unknown]
            is_same = len(pieces) == 1 and text.strip() == old_spellings[pieces[0]].strip() != ""
            origins.append(pieces if is_same or pieces[1:] else pieces * 2)
    return origins


def _count_origins(new: Tokenizer, old: Tokenizer) -> dict[str, int]:
    counts = dict.fromkeys(("kept", "from_pieces", "unknown"), 0)
    old_spellings, unknown = old.spellings(), old.special_id("unk", "end")
    roles = {i: role for role, i in new.special.items()}
    for token_id, (text, ids) in enumerate(zip(new.spellings(), new.origins or [], strict=True)):
        if token_id in roles:
            kind = "kept" if roles[token_id] in old.special else "unknown"
        elif set(ids) == {unknown}:
            kind = "unknown"
        else:
            same = len(ids) == 1 and old_spellings[ids[0]].strip() == text.strip()
            kind = "kept" if same else "from_pieces"
        counts[kind] += 1
    return counts
