import importlib

import pytest

from validate_model.worker.protocol import calls
from validate_model.worker.protocol.procedure import Procedure


@pytest.mark.torch
def test_every_declared_call_has_a_handler_in_the_module_that_it_names():
    procedures = [value for value in vars(calls).values() if isinstance(value, Procedure)]
    for procedure in procedures:
        module = importlib.import_module(f"validate_model.worker.{procedure.module}")
        assert procedure.handle.__module__ == module.__name__
    assert len(procedures) > 30
