"""The re-ranking audit: a trial's scores after k-reciprocal re-ranking. It needs only the stored embeddings."""

from petreid.audits.context import AuditContext
from petreid.evaluation.reranking import iter_reranked_blocks
from petreid.evaluation.scoring import Metrics
from petreid.evaluation.similarity import validate_embeddings
from petreid.store.audit_results import REFERENCE, AuditName


class RerankingAudit:
    name: AuditName = "reranking"

    def __init__(self, k1: int, k2: int, original_weight: float) -> None:
        self._k1, self._k2, self._original_weight = k1, k2, original_weight
        self.detail = f"k1={k1} k2={k2} lambda={original_weight}"

    def evaluate_trial(self, context: AuditContext) -> dict[str, Metrics]:
        query, gallery = validate_embeddings(context.embeddings["query"], context.embeddings["gallery"])
        blocks = iter_reranked_blocks(query, gallery, k1=self._k1, k2=self._k2, original_weight=self._original_weight)
        return {REFERENCE: context.record.metrics, "reranked": context.score_blocks(blocks)}
