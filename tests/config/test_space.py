"""Tests of W&B's distributions and nested parameters."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, model_validator
from scipy import stats

import headsweep
from headsweep.config.space import SearchSpace
from headsweep.search.unit_cube import UnitCubeEncoder
from samples import write_sweep


class NetworkParams(BaseModel):
    width: int = 1
    depth: int = Field(1, alias="n-layers")


class Params(headsweep.Params):
    x: float = 0
    kind: str = "a"
    net: NetworkParams = NetworkParams(width=64)


DISTRIBUTIONS = [
    ({"distribution": "normal", "mu": 3, "sigma": 2}, stats.norm(3, 2)),
    ({"distribution": "log_normal", "mu": -5, "sigma": 0.5}, stats.lognorm(0.5, scale=np.exp(-5))),
    ({"distribution": "beta", "a": 2, "b": 5}, stats.beta(2, 5)),
    ({"distribution": "inv_log_uniform_values", "min": 0.1, "max": 10}, stats.loguniform(0.1, 10)),
]


@pytest.mark.parametrize(("entry", "expected"), DISTRIBUTIONS)
@given(st.floats(0.001, 0.999))
def test_distribution_matches_scipy_quantiles(entry, expected, fraction):
    assert SearchSpace({"x": entry}, Params).sample_at_quantiles([fraction])["x"] == pytest.approx(
        expected.ppf(fraction), abs=1e-9
    )
    if "min" not in entry:
        rounded = SearchSpace({"x": entry | {"distribution": f"q_{entry['distribution']}", "q": 0.001}}, Params)
        assert rounded.sample_at_quantiles([fraction])["x"] == pytest.approx(expected.ppf(fraction), abs=0.00051)


def test_values_are_sampled_with_their_probabilities():
    space = SearchSpace({"kind": {"values": list("abcd"), "probabilities": [0.7, 0, 0.1, 0.2]}}, Params)
    counts = Counter(values["kind"] for values in islice(space.generate_samples(0), 4000))
    assert counts == pytest.approx({"a": 2800, "c": 400, "d": 800}, abs=90)


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_unit_cube_encoding_round_trips(point):
    parameters = {
        "kind": {"values": list("abc"), "probabilities": [0.5, 0.3, 0.2]},
        "batch_size": {"distribution": "q_log_uniform_values", "min": 8, "max": 64, "q": 8},
        "x": {"values": [5, -1, 2], "when": {"kind": "b"}},
        "net": {"parameters": {"width": {"min": 1, "max": 1000}}},
    }
    space = SearchSpace(parameters, Params)
    values = (encoder := UnitCubeEncoder.from_space(space)).decode_point(np.array(point))
    assert (params := space.complete_params(values)) in space
    assert encoder.decode_point(np.nan_to_num(encoder.encode_values(space.flatten_params(params)))) == values


def test_nested_parameters_fill_a_nested_model_and_keep_its_defaults():
    space = SearchSpace({"net": {"parameters": {"n-layers": {"values": [2, 3]}}}}, Params)
    networks = [Params(**space.complete_params(values)).net for values in space.iterate_grid(0)]
    assert sorted((net.width, net.depth) for net in networks) == [(64, 2), (64, 3)]
    assert space.build_starting_point(0, {"net": {"width": 5, "n-layers": 2}}) not in space
    with pytest.raises(headsweep.InputError, match="Did you mean width"):
        SearchSpace({"net": {"parameters": {"widht": 2}}}, Params)


def test_check_warns_about_integer_bounds_and_unreachable_rung(tmp_path, capsys):
    keys = {"method": "random", "run_cap": 2, "early_terminate": {"min_iter": 4}}
    headsweep.check(write_sweep(tmp_path, parameters={"epochs": 4, "x": {"min": 1, "max": 10}}, **keys))
    stderr = capsys.readouterr().err
    assert "add `distribution: int_uniform`" in stderr and "Nothing can be pruned" in stderr


def test_conditions_and_starting_points_use_nested_defaults():
    inner = {"n-layers": {"values": [2, 3], "when": {"net.width": 64}}}
    space = SearchSpace({"net": {"parameters": inner}}, Params)
    assert sorted(space.complete_params(values)["net"]["n-layers"] for values in space.iterate_grid(0)) == [2, 3]
    assert space.build_starting_point(0, {"net": {"n-layers": 7}})["net"] == {"width": 64, "n-layers": 7}


def test_space_contains_trial_with_derived_parameter():
    class DerivedParams(Params):
        @model_validator(mode="before")
        @classmethod
        def derive_kind(cls, values):
            return {"kind": f"at {values.get('x')}"} | values

    space = SearchSpace({"x": {"min": 0, "max": 1}}, DerivedParams)
    assert (params := space.complete_params({"x": 0.5})) in space
    assert params | {"kind": "other"} not in space
