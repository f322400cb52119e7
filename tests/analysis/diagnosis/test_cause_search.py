"""The search alone, on a runtime that is a few lines of arithmetic."""

from validate_model.analysis.diagnosis.cause_search import diagnose
from validate_model.schema.errors import CannotCheck
from validate_model.worker.protocol import Failure, Job, LazyLoad, Meaning, Mismatch, Tensor

HEALTHY = {"hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 2, "mlp_bias": False}


def shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {"up.weight": (inner, hidden)} | ({"up.bias": (inner,)} if config["mlp_bias"] else {})
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}


def runtime(job):
    if absent := tuple(key for key in HEALTHY if key not in job.config)[:1]:
        return LazyLoad(Failure("build", "KeyError", repr(absent[0]), required_keys=absent))
    needed, stored = shapes(job.config), {name: t.shape for name, t in job.tensors.items()}
    mismatches = [Mismatch(n, "unexpected", found=s) for n, s in stored.items() if n not in needed]
    for name, shape in needed.items():
        if stored.get(name) != shape:
            kind = "shape" if name in stored else "missing"
            mismatches.append(Mismatch(name, kind, shape, stored.get(name, ())))
    return LazyLoad(None, tuple(mismatches), job.config)


def search(config, stored=None, trial=runtime, meaning=None):
    tensors = {name: Tensor("F32", shape) for name, shape in (stored or shapes(HEALTHY)).items()}
    job = Job("", "", config, tensors)
    return diagnose(trial, job, runtime(job), meaning)


def changes(found):
    return [cause.candidate.changes for cause in found.causes]


def test_a_healthy_model_is_not_searched():
    assert search(HEALTHY, trial=None).causes == ()


def test_two_wrong_sizes_in_one_tensor_are_two_causes():
    found = search(HEALTHY | {"hidden_size": 16, "intermediate_size": 5})
    assert changes(found) == [{("intermediate_size",): 24}, {("hidden_size",): 8}]
    assert (found.job.config, found.attempt.clean) == (HEALTHY, True)


def test_a_count_and_a_flag_are_read_from_the_names():
    assert changes(search(HEALTHY | {"num_hidden_layers": 5})) == [{("num_hidden_layers",): 2}]
    assert changes(search(HEALTHY | {"mlp_bias": True})) == [{("mlp_bias",): False}]


def test_a_prefix_is_one_cause_however_many_tensors_carry_it():
    (cause,) = search(
        HEALTHY, {f"module.{n}": shape for n, shape in shapes(HEALTHY).items()}
    ).causes
    assert cause.candidate.rename == ("module.", "")


def test_keys_that_are_asked_for_in_turn_are_one_cause():
    found = search(
        {"num_hidden_layers": 2, "mlp_bias": False}, meaning=Meaning(HEALTHY, {}, frozenset())
    )
    assert changes(found) == [{("hidden_size",): 8, ("intermediate_size",): 24}]


def test_an_edit_that_mends_one_tensor_and_spoils_another_is_no_cause():
    found = search(HEALTHY, shapes(HEALTHY) | {"model.layers.1.up.weight": (12, 8)})
    assert (found.causes, len(found.attempt.mismatches)) == ((), 1)


def test_a_trial_that_cannot_be_made_is_passed_over():
    def fragile(job):
        if job.config["hidden_size"] != 8:
            raise CannotCheck("out of memory")
        return runtime(job)

    found = search({**HEALTHY, "intermediate_size": 48}, trial=fragile)
    assert changes(found) == [{("intermediate_size",): 24}]
