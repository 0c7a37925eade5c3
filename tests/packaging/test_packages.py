"""CPack's packages, unpacked in a root that holds only what they may count on, and that has no network."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["MBRIDGE"]).absolute().parents[1]
RUNTIMES = ["libc6", "libgcc-s1", "libstdc++6"]  # in every Debian root, as apt needs them
UNSHARE = ["unshare", "--map-root-user", "--mount", "--net"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    for tool in "cpack", "dpkg-shlibdeps", "patchelf":
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    if not (BUILD / "CPackConfig.cmake").exists():
        pytest.skip("the program is not in a build folder")
    folder = tmp_path_factory.mktemp("packages")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, cwd=folder)
    return folder


@pytest.fixture
def root(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("namespaces cannot be made here")
    for folder in "proc", "tmp", "opt/some where":
        (tmp_path / folder).mkdir(parents=True)
    shutil.copytree(ROOT / "tests/golden/deepseek_v3_mtp", tmp_path / "golden")
    return tmp_path


def add_libraries(root, debian_packages):
    # A dependency may be a name that another package provides.
    installed = run("dpkg-query", "--show", "--showformat=${binary:Package} ${Package} ${Provides}\n").splitlines()
    providers = [line.split()[0] for line in installed if set(re.split("[ ,]", line)) & set(debian_packages)]
    files = run("dpkg-query", "--listfiles", *providers).splitlines()
    loader = re.search(r"interpreter: (.*)\]", run("readelf", "--program-headers", BUILD / "bin/mbridge"))[1]
    for file in [loader, *(file for file in files if re.search(r"\.so\.\d", file))]:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])


def check_conversions(root, program):
    def mbridge(*arguments):
        enter = 'mount --rbind /proc "$0/proc" && exec unshare --root "$0" "$@"'
        return run(*UNSHARE, "sh", "-c", enter, root, program, *arguments, env={"PATH": os.environ["PATH"]})

    mbridge("import", "--hf-model", "/golden/hf", "--megatron-path", "/tmp/imported")
    mbridge("export", "--megatron-path", "/tmp/imported", "--hf-path", "/tmp/exported")
    # Megatron-Bridge wrote this one.
    mbridge("verify", "--hf-model", "/tmp/exported", "--megatron-path", "/golden/megatron")
    assert '"problems":[]' in "".join(mbridge("plugins", "--json").split())


def check_extras(prefix):
    assert "Apache License" in (prefix / "share/doc/mbridge/LICENSE").read_text()
    assert (prefix / "share/doc/mbridge/docs/installing.md").exists()
    assert "complete " in (prefix / "share/bash-completion/completions/mbridge").read_text()


def relations(deb, field):
    return [each.split()[0] for each in run("dpkg-deb", "--field", deb, field).split(",")]


def test_the_archive_converts_with_only_the_c_and_cpp_runtimes(packages, root):
    [archive] = packages.glob("*.tar.gz")
    prefix = root / "opt/some where"
    run("tar", "-xf", archive, "-C", prefix, "--strip-components=1")
    add_libraries(root, RUNTIMES)
    (root / "mbridge").symlink_to("opt/some where/bin/mbridge")
    check_conversions(root, "/mbridge")
    check_extras(prefix)
    assert list((prefix / "share/doc/mbridge/licenses").glob("libisal*"))


def test_the_deb_converts_with_only_what_it_depends_on(packages, root):
    [deb] = packages.glob("*.deb")
    run("dpkg-deb", "--extract", deb, root)
    add_libraries(root, relations(deb, "Depends"))
    check_conversions(root, "/usr/bin/mbridge")
    check_extras(root / "usr")
    assert (root / "usr/share/doc/mbridge/copyright").exists()
    assert not (root / "usr/lib/mbridge/libraries").exists()


def test_the_deb_only_recommends_what_the_converter_can_do_without(packages):
    [deb] = packages.glob("*.deb")
    assert not re.search("python|mpi|curl|ssl|cuda|nvidia|nccl", " ".join(relations(deb, "Depends")))
    recommended = " ".join(relations(deb, "Recommends"))
    assert "libcurl" in recommended and "python3" in recommended
    assert ("openmpi-bin" in recommended) == (BUILD / "lib/mbridge/modules/mpi.so").exists()


def test_a_plain_installation_carries_no_libraries(packages, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    check_extras(tmp_path)
    assert not (tmp_path / "lib/mbridge/libraries").exists()
    assert "$ORIGIN" not in run("readelf", "--dynamic", tmp_path / "bin/mbridge")
