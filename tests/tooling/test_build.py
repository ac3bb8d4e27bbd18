"""What tools/build.py chooses to compile. Nothing is compiled here."""

import pytest

import build

EVERYTHING = ["sm_80", "sm_90a", "sm_100f", "sm_120f"]


def names(architectures):
    return [arch.name for arch in architectures]


@pytest.mark.parametrize(
    ("arch_list", "toolkit", "expected"),
    [
        ("", (13, 0), EVERYTHING),
        ("All", (12, 9), EVERYTHING),
        ("", (12, 8), ["sm_80", "sm_90a"]),
        ("9.0", (13, 0), ["sm_90a"]),
        ("9.0a", (13, 0), ["sm_90a"]),
        ("9.0+PTX", (13, 0), ["sm_80", "sm_90a"]),
        ("8.6;8.9", (13, 0), ["sm_80"]),
        ("12.1 10.3,9.0", (13, 0), ["sm_90a", "sm_100f", "sm_120f"]),
        ("7.5;9.0", (13, 0), ["sm_90a"]),
        ("Ada;Blackwell", (13, 0), ["sm_80", "sm_100f", "sm_120f"]),
        # The PTX serves a card that has no entry, or that the toolkit does not know.
        ("11.0", (13, 0), ["sm_80"]),
        ("12.0", (12, 4), ["sm_80"]),
    ],
)
def test_architectures(arch_list, toolkit, expected):
    assert names(build.choose_architectures(arch_list, toolkit)) == expected


@pytest.mark.parametrize(
    ("arch_list", "message"), [("sm_90", "must look like"), ("7.0;7.5", "8.0 or later")]
)
def test_bad_architectures(arch_list, message):
    with pytest.raises(build.BuildError, match=message):
        build.choose_architectures(arch_list, (13, 0))


@pytest.fixture
def install_nvcc(monkeypatch, tmp_path):
    """Makes CUDA_HOME a toolkit whose nvcc only tells its release."""
    for name in ("TORCH_FP4_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def install(release):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        nvcc.chmod(0o755)
        return str(nvcc)

    return install


def test_toolkit_is_found_and_can_be_declined(install_nvcc, monkeypatch):
    nvcc = install_nvcc("12.9")
    toolkit = build.find_toolkit()
    assert (toolkit.nvcc, toolkit.version) == (nvcc, (12, 9))
    assert names(toolkit.architectures) == EVERYTHING
    monkeypatch.setenv("TORCH_FP4_CUDA", "0")
    assert build.find_toolkit() is None
    monkeypatch.setenv("TORCH_FP4_CUDA", "yes")
    with pytest.raises(build.BuildError, match="must be 0 or 1, got 'yes'"):
        build.find_toolkit()


@pytest.mark.parametrize(("release", "reason"), [("11.8", "older than"), (None, "not found")])
def test_without_a_usable_toolkit(install_nvcc, monkeypatch, capsys, release, reason):
    if release:
        install_nvcc(release)
    else:
        monkeypatch.setattr(build, "find_nvcc", lambda: None)
    assert build.find_toolkit() is None
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("TORCH_FP4_CUDA", "1")
    with pytest.raises(build.BuildError, match=reason):
        build.find_toolkit()


@pytest.fixture
def install_rocm(monkeypatch, tmp_path):
    """Makes ROCM_PATH a folder with a version header, and a clang++ that does nothing."""
    for name in ("TORCH_FP4_ROCM", "HIP_CLANG_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    def install(major, clang="lib/llvm/bin/clang++"):
        header = f"#define HIP_VERSION_MAJOR {major}\n#define HIP_VERSION_MINOR 2\n"
        for name, text in (("include/hip/hip_version.h", header), (clang, "#!/bin/sh\n")):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (tmp_path / clang).chmod(0o755)

    return install


def test_rocm_gets_a_library_of_its_own(install_rocm, monkeypatch):
    install_rocm(7)
    rocm, compiler = build.find_rocm(), build.find_compiler()
    assert rocm.version == (7, 2)
    main = build.main_library(compiler, build.Toolkit("nvcc", (13, 0), [build.SM90]))
    hip = build.hip_library(compiler, rocm, main)
    assert {source.suffix for source, _ in main.objects.values()} == {".cpp", ".cu"}
    assert {source.suffix for source, _ in hip.objects.values()} == {".cpp", ".hip"}
    # The libraries share objects, but none whose code depends on the back end.
    for name, (source, words) in hip.objects.items():
        if source.parent.name == "binding" and "FP4_WITH" in source.read_text():
            assert name not in main.objects
            assert "-DFP4_WITH_HIP" in words
    monkeypatch.setenv("TORCH_FP4_ROCM", "0")
    assert build.find_rocm() is None


@pytest.mark.parametrize(
    ("installed", "reason"),
    [((6,), "older than ROCm 7"), ((7, "cc"), "clang++ was not"), (None, "version.h was not")],
)
def test_without_a_usable_rocm(install_rocm, monkeypatch, capsys, installed, reason):
    if installed:
        install_rocm(*installed)
    assert build.find_rocm() is None
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("TORCH_FP4_ROCM", "1")
    with pytest.raises(build.BuildError, match="Point ROCM_PATH at"):
        build.find_rocm()


def test_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="no-such-compiler was not found"):
        build.find_compiler()


@pytest.mark.parametrize("arch_list", ["", "8.0"])
def test_hopper_sources_are_compiled_for_hopper_alone(arch_list):
    architectures = build.choose_architectures(arch_list, (13, 0))
    toolkit = build.Toolkit("nvcc", (13, 0), architectures)
    commands = build.compile_commands(build.find_compiler(), toolkit)
    targets = {True: set(), False: set()}
    for source, words in commands:
        assert ("-DFP4_WITH_SM90" in words) == (build.SM90 in architectures)
        if source.suffix == ".cu":
            gencodes = (word.partition("=")[2] for word in words if word.startswith("-gencode"))
            targets[source.parent.name == "sm90"].add(tuple(gencodes))
    assert targets[False] == {tuple(arch.gencode for arch in architectures)}
    assert targets[True] == (set() if arch_list else {(build.SM90.gencode,)})
