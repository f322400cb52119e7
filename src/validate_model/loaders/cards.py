"""Read a model card's metadata, as the Hub does."""


def card_metadata(card: bytes) -> dict[str, object]:
    """The YAML block at the top of a card. Raises ``ValueError`` where that cannot be read."""
    from huggingface_hub import ModelCard

    try:
        text = card.decode("utf-8-sig", errors="replace")
        return dict(ModelCard(text).data.to_dict())  # type: ignore[no-untyped-call]
    except Exception as error:
        # Both the YAML parser and `ModelCard` raise errors of their own types for odd values.
        mark = getattr(error, "problem_mark", None)
        # The error's text quotes the file, which may hold a secret.
        raise ValueError(f"at line {mark.line + 2}" if mark else "as a mapping") from None
