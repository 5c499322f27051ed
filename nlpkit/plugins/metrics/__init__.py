"""Metrics for generated text."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_metrics(register: Register) -> None:
    register("rouge", f"{__name__}.rouge:Rouge", "ROUGE-1/2/L F, repeats counted, true LCS")
    register("rouge-sets", f"{__name__}.rouge_sets:RougeSets", "The `rouge` package's figures")
    register("bleu", f"{__name__}.bleu:Bleu", "nltk's sentence BLEU-4, smoothing method 1")
    register("exact-match", f"{__name__}.edits:ExactMatch", "Share of identical texts")
    register("cer", f"{__name__}.edits:CharacterErrorRate", "Character error rate; lower is better")
