import ast
import sys
from pathlib import Path

from validate_model import worker

LIBRARIES = {"mlx", "mlx_lm", "mlx_vlm", "transformers", "tokenizers", "huggingface_hub"}
LIBRARIES |= {"numpy", "jinja2", "tqdm", "PIL", "safetensors"}  # these come with the runtimes
LIBRARIES |= {"torch", "sentence_transformers", "mlx_embeddings", "mlx_audio", "minijinja"}


def test_the_worker_is_python_3_10_and_imports_only_its_runtimes():
    root, imported = Path(worker.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= len(path.relative_to(root).parts), path
                imported |= set() if node.level else {node.module.partition(".")[0]}
    assert imported - sys.stdlib_module_names <= LIBRARIES
