"""What the host does for a plugin's own op, seen through `mbridge selftest`."""

import json

import pytest

SIZES = "fp32 documents=9 heads=2 widths=4"


@pytest.fixture
def selftest(mbridge):
    plugin = mbridge.path.parents[1] / "test-plugins/ops/head_matrix.so"

    def run(*flags, device="cpu", status=0):
        result = mbridge.attempt("selftest", "--plugin-path", plugin, "--device", device, *flags)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


def test_a_kernel_made_of_the_hosts_threads_and_products_passes_its_own_cases(selftest):
    cases = json.loads(selftest("--only", "head_matrix.fast", "--json").stdout)["cases"]
    assert [case["kernels"] for case in cases] == [["the CPU kernel of head_matrix.fast"]] * 2


def test_a_wrong_gradient_is_found(selftest):
    report = selftest("--case", f"head_matrix.fast {SIZES} parameters=16 scale=1 slip=0.01", status=1).stdout
    assert "dx0 is off by 0.01" in report
    assert "dp0" not in report


def test_without_a_cpu_kernel_the_reference_runs_and_the_log_says_so(selftest):
    assert selftest("--only", "head_matrix.plain").stderr.count("head_matrix.plain has no CPU kernel") == 1


@pytest.mark.parametrize(
    ("settings", "device", "naming"),
    [
        ("parameters=16 scale=1 slip=0", "emulator", "no emulated GPU kernel for head_matrix.fast"),
        ("parameters=15 scale=1 slip=0", "cpu", "W is not square"),
        ("parameters=16 slip=0", "cpu", "the CPU kernel of head_matrix.fast failed: it needs the option scale"),
    ],
)
def test_what_cannot_run_is_named(selftest, settings, device, naming):
    assert naming in selftest("--case", f"head_matrix.fast {SIZES} {settings}", device=device, status=1).stdout


def test_a_case_with_too_many_inputs_is_a_usage_error(selftest):
    assert (
        "must list 1 sizes"
        in selftest("--case", "head_matrix.fast fp32 documents=9 heads=2,2 widths=4,4", status=2).stderr
    )
