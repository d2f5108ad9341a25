"""Each method on values worked by hand, and the rules that hold for all of them."""

import numpy as np
import pytest

import afinar
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.merging import sparsifiers
from afinar.merging.methods import METHODS

ZERO = [0, 0, 0, 0]
ROOT_HALF = 0.5**0.5


def merged(*models, base=None, stored=np.float32, **options):
    def state(values):
        return None if values is None else {"w": np.asarray(values).astype(stored)}

    return afinar.merge([state(m) for m in models], base=state(base), **options)["w"].numpy()


@pytest.mark.parametrize(
    ("models", "options", "expected"),
    [
        ([[1, 2], [3, 6]], {"method": "linear"}, [2, 4]),
        ([[1, 2], [3, 6]], {"method": "linear", "weights": [3, 1]}, [1.5, 3]),
        ([[1, 2], [3, 6]], {"method": "linear", "weights": [3, 1], "normalize": False}, [6, 12]),
        ([[3, 6]], {"method": "linear", "base": [1, 2]}, [2, 4]),
        ([[2, 1], [4, 0]], {"method": "task_arithmetic", "base": [1, 1]}, [5, 0]),
        (
            [[2, 1], [4, 0]],
            {"method": "task_arithmetic", "base": [1, 1], "parameters": {"lambda": 0.5}},
            [3, 0.5],
        ),
        # Trimmed to [4, -3, 0, 0] and [2, 0, 0, -5] and [0, 1, 0, 2]; the signs are + - . -
        (
            [[4, -3, 1, 2], [2, 1, 1, -5], [0, 1, 0.5, 2]],
            {"method": "ties", "base": ZERO, "density": 0.5},
            [3, -3, 0, -5],
        ),
        (
            [[4, -3, 1, 2], [2, 1, 1, -5], [0, 1, 0.5, 2]],
            {"method": "ties", "base": ZERO, "density": 0.5, "weights": [1, 3, 9]},
            [2.5, 1, 0, 2],
        ),
        ([np.ones(10)], {"method": "ties", "base": np.zeros(10)}, [1, 1, *[0] * 8]),
        ([[1, 0], [0, 1]], {"method": "slerp"}, [ROOT_HALF, ROOT_HALF]),
        ([[0, 2]], {"method": "slerp", "base": [2, 0], "t": 1 / 3}, [3**0.5, 1]),
        (np.eye(3), {"method": "slerp"}, [0.5, 0.5, ROOT_HALF]),
        ([[1, 0], [0, 1]], {"method": "nuslerp", "weights": [2, 1]}, [0.75**0.5, 0.5]),
        ([[1, 0], [0, 3]], {"method": "multislerp"}, [2 * ROOT_HALF] * 2),
        (np.eye(3) * [1, 2, 3], {"method": "karcher"}, [2 / 3**0.5] * 3),
        # The deltas are 60 degrees apart, so two thirds of their mean is kept.
        ([[2, 0], [1, 3**0.5]], {"method": "model_stock", "base": [0, 0]}, [1, 3**-0.5]),
        ([[3, -1, 1], [1, 2, -2]], {"method": "sce", "base": [0, 0, 0]}, [2.1, 2, -2]),
        (
            [[5, -3, 0.5]],
            {"method": "nearswap", "base": [0, 0, 0], "t": 1},
            [1, -1, 0.5],
        ),
        ([[0.1, 0.2, 9, 0.3, 0.4]], {"method": "arcee_fusion", "base": [0] * 5}, [0, 0, 9, 0, 0]),
        ([[2, 4, 0, 0], [4, 0, 1, 0]], {"method": "ram", "base": ZERO}, [3, 4, 1, 0]),
        ([[2, 4, 0, 0], [4, 0, 1, 0]], {"method": "ramplus_tl", "base": ZERO}, [3, 4.08, 1.02, 0]),
        (
            [[9, 3, 2, 1]],
            {"method": "breadcrumbs", "base": ZERO, "density": 0.5, "parameters": {"gamma": 0.25}},
            [0, 3, 2, 0],
        ),
        ([[1, 2]], {"method": "passthrough", "parameters": {"scale": 3}}, [3, 6]),
        (np.eye(3), {"method": "hierarchical", "leaf": "linear"}, [0.5, 0.25, 0.25]),
        (np.eye(5), {"method": "hierarchical", "leaf": "linear"}, [0.25] * 3 + [0.125] * 2),
        (np.eye(3), {"method": "hierarchical", "leaf": "slerp"}, [ROOT_HALF, 0.5, 0.5]),
        # The right half is 1 + [4, -3]. Against [2, 1] it wins the second entry's sign.
        (
            [[3, 2], [3, 2], [7, -2]],
            {"method": "hierarchical", "leaf": "ties", "base": [1, 1], "density": 1},
            [4, -2],
        ),
    ],
)
def test_values_worked_by_hand(models, options, expected):
    np.testing.assert_allclose(merged(*models, **options), expected, rtol=1e-6, atol=1e-7)


def test_dare_divides_survivors_by_their_chance_and_averages():
    ones, zeros = np.ones((300, 1000)), np.zeros((300, 1000))
    single = merged(ones, base=zeros, method="dare", drop_prob=0.75)
    assert set(np.unique(single)) == {0, 4}
    assert single.mean() == pytest.approx(1, abs=0.01)
    for first, second in [(single[:, 1:], single[:, :-1]), (single[:150], single[150:])]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01

    pair = merged(ones, ones, base=zeros, method="dare")  # the two masks are independent
    shares = np.unique(pair, return_counts=True)[1] / pair.size
    np.testing.assert_allclose(shares, [0.25, 0.5, 0.25], atol=0.005)
    assert not np.array_equal(pair, merged(ones, ones, base=zeros, method="dare", seed=1))


def test_della_keeps_larger_entries_more_often():
    delta = np.tile([1.0, -3.0, 2.0], (20_000, 1))
    kept = merged(delta, base=0 * delta, method="della_linear", parameters={"epsilon": 0.3}) != 0
    np.testing.assert_allclose(kept.mean(axis=0), [0.2, 0.8, 0.5], atol=0.015)


@pytest.mark.parametrize("stored", [np.float32, BFLOAT16])
def test_della_ranks_as_a_stable_sort_does(stored):
    values = np.random.default_rng(0).normal(size=(5, 700)).astype(stored).astype(np.float32)
    values[3], values[4, ::2] = -1, 0
    ranks = np.empty_like(values)
    sparsifiers._assign_by_rank(values, np.arange(700, dtype=np.float32), ranks)
    assert np.array_equal(ranks, np.abs(values).argsort(kind="stable").argsort())


def test_the_result_is_rounded_once():
    result = merged(*[[1.003]] * 3, base=[1.0], method="task_arithmetic", dtype="bfloat16")
    assert (result.dtype, float(result[0])) == (BFLOAT16, 1.0078125)


def test_float64_keeps_its_precision():
    result = merged([1 + 1e-12], [1 + 3e-12], base=[1], method="ties", stored=np.float64)
    assert result[0] - 1 == pytest.approx(2e-12, rel=1e-3, abs=0)


def every_method(name, first, second, base, **options):
    method = METHODS[name]
    models = [first, second][: min(method.most, 2)]
    options |= {"t": 0.1} if name == "nearswap" else {}
    options |= {"parameters": {"select_topk": 0.5}} if name == "sce" else {}
    return merged(*models, base=None if method.base == "unused" else base, method=name, **options)


@pytest.mark.parametrize("name", METHODS)
def test_no_method_depends_on_the_thread_count_or_on_how_inputs_are_stored(name):
    inputs = np.random.default_rng(0).standard_normal((3, 600, 1000)).astype(BFLOAT16)
    with afinar.use_threads(1):
        expected = every_method(name, *inputs, dtype="bfloat16")
    with afinar.use_threads(5):
        assert every_method(name, *inputs, stored=BFLOAT16).tobytes() == expected.tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", METHODS)
def test_every_method_copes_with_degenerate_tensors(name):
    x = np.array([[1.0, -2.0], [0.5, 3.0]])
    for inputs in [(x, -x, 0 * x), (x, x, 0 * x), (0 * x, 0 * x, 0 * x), (x, 0 * x, x), (2, 3, 1)]:
        assert np.isfinite(every_method(name, *inputs)).all()
    np.testing.assert_allclose(every_method(name, x, x, x), x, rtol=1e-6)
    assert every_method(name, x[:0], x[:0], x[:0]).shape == (0, 2)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "passthrough"])
def test_no_method_lets_nan_through(name):
    with pytest.raises(afinar.InputError, match="Tensor w has 2 NaN or infinite"):
        every_method(name, [np.nan, 1, np.inf], [1, 2, 3], [0, 1, 2], stored=BFLOAT16)


OTHER_VALUES = {"density": 0.4, "t": 0.3, "epsilon": 0.3, "gamma": 0.05, "max_iter": 1}
OTHER_VALUES |= {"eps": 1e3, "tol": 1e3}
NEEDED = {
    ("nuslerp", "nuslerp_row_wise"): {"nuslerp_flatten": False},
    ("ramplus_tl", "r"): {"epsilon": 0.5},
    ("ramplus_tl", "alpha"): {"epsilon": 0.5},
}


@pytest.mark.parametrize("name", METHODS)
def test_every_parameter_that_a_method_accepts_changes_its_result(name):
    method, (base, *models) = METHODS[name], np.random.default_rng(0).standard_normal((4, 8, 25))
    models, base = models[: min(method.most, 3)], None if method.base == "unused" else base
    start = {"t": 0.1} if name == "nearswap" else {}
    weights = [1, 2, 4][: len(models)] if "weight" in method.own else None

    def result(parameters, weights=weights):
        return merged(*models, base=base, method=name, weights=weights, parameters=parameters)

    for key, default in method.parameters.items():
        before = start | NEEDED.get((name, key), {})
        value = not default if isinstance(default, bool) else OTHER_VALUES.get(key, 0.7)
        after = result(before, None) if key == "weight" else result(before | {key: value})
        assert not np.allclose(after, result(before), rtol=0, atol=1e-6), key


def test_overflow_on_output_is_an_error():
    with pytest.raises(afinar.InputError, match=r"w has 1 value too large for float16.*bfloat16"):
        merged([7e4, 1], [7e4, 1], method="linear", dtype="float16")


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (1, {"method": "linear"}, "at least two inputs"),
        (2, {"method": "ties"}, "ties needs a base"),
        (2, {"method": "hierarchical", "leaf": "dare"}, "needs a base"),
        (2, {"method": "hierarchical"}, "needs a leaf"),
        (2, {"method": "hierarchical", "leaf": "nearswap"}, "cannot be a leaf"),
        (2, {"method": "linear", "leaf": "slerp"}, "only to hierarchical"),
        (2, {"method": "tie"}, "Did you mean 'ties'"),
        (2, {}, "method: is required"),
        (3, {"method": "nuslerp"}, "exactly 2"),
        (2, {"method": "linear", "weights": [1]}, "1 weight for 2 models"),
        (2, {"method": "linear", "weights": [1, -1]}, "sum to 0"),
        (2, {"method": "linear", "weights": [1, np.nan]}, "finite"),
        (1, {"method": "ties", "base": [0], "weights": [0.3]}, "divided by itself.*--no-normalize"),
        (2, {"method": "ties", "base": [0], "weights": [2, -1]}, "would add the change"),
        (2, {"method": "dare", "base": [0], "weights": [1, -2]}, "would add the change"),
        (2, {"method": "dare", "base": [0], "density": 1, "seed": 1}, "seed: has no effect"),
        (1, {"method": "ties", "base": [0], "density": 1, "parameters": "rescale=1"}, "no effect"),
        (2, {"method": "karcher", "parameters": "max_iter=2.5"}, "a whole number"),
        (2, {"method": "karcher", "parameters": "tol"}, "'tol' needs a value"),
        (2, {"method": "linear", "density": 0.5}, "linear does not use 'density'"),
        (2, {"method": "linear", "seed": 1}, "seed: has no effect"),
        (2, {"method": "linear", "base": [0]}, "does not use a base"),
        (2, {"method": "slerp", "weights": [1, 2]}, "slerp does not use 'weight'"),
        (2, {"method": "slerp", "t": 1.5}, "t: should be less than or equal to 1"),
        (2, {"method": "ties", "base": [0], "density": 0}, "density: should be greater than 0"),
        (2, {"method": "dare", "base": [0], "drop_prob": 1}, "drop_prob: should be less than 1"),
        (2, {"method": "dare", "base": [0], "drop_prob": 0.5, "density": 0.5}, "together"),
        (2, {"method": "della", "base": [0], "density": 0.9}, "must lie inside"),
        (2, {"method": "ties", "base": [0], "parameters": "lamda=1"}, "Did you mean 'lambda'"),
        (2, {"method": "sce", "base": [0], "parameters": "select_topk=2"}, "between 0 and 1"),
        (1, {"method": "sce", "base": [0], "parameters": "select_topk=0.5"}, "keep nothing"),
        (1, {"method": "nearswap", "base": [0]}, "needs a value for t"),
    ],
)
def test_each_mistake_has_its_own_message(count, options, message):
    with pytest.raises(afinar.InputError, match=message):
        merged(*[[1]] * count, **options)
