"""Embed texts with sentence-transformers, as the reference for an embedding model."""

from ..protocol import Job, Obstacle, calls, one_line


@calls.reference_vectors.handler
def embed(job: Job, texts: list[str]) -> list[list[float]]:
    try:
        from sentence_transformers import SentenceTransformer

        options = {"trust_remote_code": job.trust_remote_code, "local_files_only": True}
        model = SentenceTransformer(job.folder, device="cpu", **options).float()
        return [vector.tolist() for vector in model.encode(texts)]
    except Exception as error:
        raise Obstacle(f"sentence-transformers cannot run it: {one_line(error)}") from None
