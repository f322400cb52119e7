"""sentence-transformers, as the reference for what an embedding model's modules mean."""

from ..protocol import Obstacle, one_line


def embed(folder: str, texts: list[str], trust_remote_code: bool) -> list[list[float]]:
    try:
        from sentence_transformers import SentenceTransformer

        options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
        model = SentenceTransformer(folder, device="cpu", **options).float()
        return [vector.tolist() for vector in model.encode(texts)]
    except Exception as error:
        raise Obstacle(f"sentence-transformers cannot run it: {one_line(error)}") from None
