"""Metrics."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_metrics(register: Register) -> None:
    register("rouge", f"{__name__}.rouge:Rouge", "ROUGE-1/2/L F, repeats counted, true LCS")
    register("rouge-sets", f"{__name__}.rouge_sets:RougeSets", "The `rouge` package's figures")
    register("bleu", f"{__name__}.bleu:Bleu", "nltk's sentence BLEU-4, smoothing method 1")
    register("exact-match", f"{__name__}.edits:ExactMatch", "Share of identical texts")
    register("cer", f"{__name__}.edits:CharacterErrorRate", "Character error rate; lower is better")
    register("accuracy", f"{__name__}.labels:Accuracy", "Share of right labels")
    register("f1", f"{__name__}.labels:F1", "F1: of entities or label sets, binary, or macro")
    register("macro-f1", f"{__name__}.labels:MacroF1", "Mean of each label's or entity type's F1")
    register("pearson", f"{__name__}.numbers:Pearson", "Linear correlation of numbers")
    register("mae", f"{__name__}.numbers:MeanAbsoluteError", "Mean absolute error; lower is better")
    register("recall@k", f"{__name__}.ranking:Recall", "Share of right texts in the first k hits")
    register("mrr@k", f"{__name__}.ranking:ReciprocalRank", "1 / the first right hit's rank, to k")
    register("ndcg@k", f"{__name__}.ranking:Ndcg", "Right hits in the first k, weighted by rank")
    register("spearman", f"{__name__}.spearman:Spearman", "Rank correlation of scores")
