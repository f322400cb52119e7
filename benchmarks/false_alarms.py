"""Popular models at full size: none may get a finding that is not known to be true."""

import os

from fixtures.findings import notable, rules
from fixtures.full_size import POPULAR, build_popular
from validate_model import validate_many


def score(root):
    if not (corpus := os.environ.get("VALIDATE_MODEL_CORPUS")):
        print("\nFull-size models: not run, since VALIDATE_MODEL_CORPUS is not set")
        return []
    repos = [build_popular(model, corpus, root) for model in POPULAR]
    wrong = []
    for model, result in zip(POPULAR, validate_many(repos, depth="headers", jobs=2), strict=True):
        if rules(result) != list(model.true) or result.verdict == "incomplete":
            wrong.append(model.folder)
            print(f"  {model.folder}: {notable(result) or result.obstacles}")
    return [(f"false verdicts on {len(POPULAR)} full-size popular models: {wrong}", not wrong)]
