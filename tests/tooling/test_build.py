"""What tools/build.py chooses to compile, and with what."""

import importlib
import os
import sys
import sysconfig

import pytest

import build
import release
import toolchains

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
        ("12.0", (12, 6), ["sm_80"]),
    ],
)
def test_architectures(arch_list, toolkit, expected):
    assert names(toolchains.choose_architectures(arch_list, toolkit)) == expected


@pytest.mark.parametrize(
    ("arch_list", "message"), [("sm_90", "must look like"), ("7.0;7.5", "8.0 or later")]
)
def test_bad_architectures(arch_list, message):
    with pytest.raises(toolchains.BuildError, match=message):
        toolchains.choose_architectures(arch_list, (13, 0))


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
    toolkit = toolchains.find_toolkit()
    assert (toolkit.nvcc, toolkit.version) == (nvcc, (12, 9))
    assert names(toolkit.architectures) == EVERYTHING
    monkeypatch.setenv("TORCH_FP4_CUDA", "0")
    assert toolchains.find_toolkit() is None
    monkeypatch.setenv("TORCH_FP4_CUDA", "yes")
    with pytest.raises(toolchains.BuildError, match="must be 0 or 1, got 'yes'"):
        toolchains.find_toolkit()


@pytest.mark.parametrize(
    ("release", "reason"),
    [("11.8", "older than"), ("12.0", "older than CUDA 12.6"), (None, "not found")],
)
def test_without_a_usable_toolkit(install_nvcc, monkeypatch, capsys, release, reason):
    if release:
        install_nvcc(release)
    else:
        monkeypatch.setattr(toolchains, "find_nvcc", lambda: None)
    assert toolchains.find_toolkit() is None
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("TORCH_FP4_CUDA", "1")
    with pytest.raises(toolchains.BuildError, match=reason):
        toolchains.find_toolkit()


@pytest.fixture
def install_rocm(monkeypatch, tmp_path):
    """Makes ROCM_PATH a folder with a version header, and a clang++ that does nothing."""
    for name in ("TORCH_FP4_ROCM", "HIP_CLANG_PATH", "ROCM_HOME"):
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
    rocm, compiler = toolchains.find_rocm(), toolchains.find_compiler()
    assert rocm.version == (7, 2)
    main = build.main_library(compiler, toolchains.Toolkit("nvcc", (13, 0), [toolchains.SM90]))
    hip = build.hip_library(compiler, rocm, main)
    assert {source.suffix for source, _ in main.objects.values()} == {".cpp", ".cu"}
    assert {source.suffix for source, _ in hip.objects.values()} == {".cpp", ".hip"}
    # The libraries share objects, but none whose code depends on the back end.
    for name, (source, words) in hip.objects.items():
        if source.parent.name == "binding" and "FP4_WITH" in source.read_text():
            assert name not in main.objects
            assert "-DFP4_WITH_HIP" in words
    monkeypatch.setenv("TORCH_FP4_ROCM", "0")
    assert toolchains.find_rocm() is None


@pytest.mark.parametrize(
    ("installed", "reason"),
    [((6,), "older than ROCm 7"), ((7, "cc"), "clang++ was not"), (None, "version.h was not")],
)
def test_without_a_usable_rocm(install_rocm, monkeypatch, capsys, installed, reason):
    if installed:
        install_rocm(*installed)
    assert toolchains.find_rocm() is None
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("TORCH_FP4_ROCM", "1")
    with pytest.raises(toolchains.BuildError, match="Point ROCM_PATH at"):
        toolchains.find_rocm()


@pytest.fixture
def no_rocm_is_named(install_rocm, monkeypatch, tmp_path):
    monkeypatch.delenv("ROCM_PATH")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "site"))
    for name in ("USUAL_ROCM", "AMD_DRIVER"):
        monkeypatch.setattr(toolchains, name, tmp_path / name)


@pytest.mark.usefixtures("no_rocm_is_named")
@pytest.mark.parametrize("way", ["ROCM_HOME", "wheel", "hipcc"])
def test_rocm_is_found_where_torch_finds_it(install_rocm, monkeypatch, tmp_path, way):
    install_rocm(7)
    assert toolchains.find_rocm() is None
    if way == "ROCM_HOME":
        monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    elif way == "hipcc":
        install_rocm(7, "bin/hipcc")
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    else:
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "_rocm_sdk_core").symlink_to(tmp_path)
        (tmp_path / "__init__.py").write_text("raise SystemExit")
        (tmp_path / "lib/llvm/amdgcn/bitcode").mkdir(parents=True)
        importlib.invalidate_caches()
    rocm = toolchains.find_rocm()
    assert rocm.home.samefile(tmp_path)
    flag = f"--rocm-device-lib-path={rocm.home}/lib/llvm/amdgcn/bitcode"
    assert (flag in build.hip_command(rocm)) == (way == "wheel")


@pytest.mark.usefixtures("no_rocm_is_named")
def test_an_amd_machine_with_no_rocm_is_told(capsys):
    assert (toolchains.find_rocm(), capsys.readouterr().err) == (None, "")
    toolchains.AMD_DRIVER.touch()
    assert toolchains.find_rocm() is None
    assert "no code for AMD GPUs" in capsys.readouterr().err


def test_a_compiler_with_an_old_library_is_refused(monkeypatch, tmp_path):
    (tmp_path / "version").write_text("#define __cpp_lib_span 202002L\n")  # as in g++ 10
    monkeypatch.setenv("CXXFLAGS", f"-I{tmp_path}")
    with pytest.raises(toolchains.BuildError, match=r"bit_cast is missing.*g\+\+ 11 or later"):
        toolchains.find_compiler()


def test_a_host_compiler_that_nvcc_refuses(monkeypatch, tmp_path):
    """It is refused before anything is compiled."""
    monkeypatch.setenv("TORCH_FP4_CUDA", "")
    if not toolchains.find_toolkit():
        pytest.skip("there is no nvcc")
    monkeypatch.setenv("NVCCFLAGS", "-U__GNUC__ -D__GNUC__=99")
    with pytest.raises(toolchains.BuildError, match=r"unsupported GNU version.*Set CXX"):
        build.build(tmp_path / "library.so", tmp_path / "objects")
    assert not list(tmp_path.iterdir())


def test_cuda_sources_compile_beside_a_new_glibc(monkeypatch, tmp_path):
    """A stand-in for its math.h adds the declarations that clash with CUDA's."""
    monkeypatch.setenv("TORCH_FP4_CUDA", "")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setenv("NVCCFLAGS", f"-isystem {tmp_path}")
    toolkit = toolchains.find_toolkit() or pytest.skip("there is no nvcc")
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits" / "mathcalls.h").write_text("""
        #include_next <bits/mathcalls.h>
        #ifdef __USE_GNU
        extern double rsqrt(double) noexcept(true), sinpi(double) noexcept(true);
        #endif
    """)
    commands = dict(build.compile_commands(toolchains.find_compiler(), toolkit))
    source = build.SOURCES / "cuda" / "driver.cu"
    command = [*commands[source], "-c", str(source), "-o", str(tmp_path / "driver.o")]
    assert toolchains.first_error(command) is None


def test_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(toolchains.BuildError, match="no-such-compiler was not found"):
        toolchains.find_compiler()


@pytest.mark.parametrize("arch_list", ["", "8.0"])
def test_hopper_sources_are_compiled_for_hopper_alone(arch_list):
    architectures = toolchains.choose_architectures(arch_list, (13, 0))
    toolkit = toolchains.Toolkit("nvcc", (13, 0), architectures)
    commands = build.compile_commands(toolchains.find_compiler(), toolkit)
    targets = {True: set(), False: set()}
    for source, words in commands:
        assert ("-DFP4_WITH_SM90" in words) == (toolchains.SM90 in architectures)
        if source.suffix == ".cu":
            gencodes = (word.partition("=")[2] for word in words if word.startswith("-gencode"))
            targets[source.parent.name == "sm90"].add(tuple(gencodes))
    assert targets[False] == {tuple(arch.gencode for arch in architectures)}
    assert targets[True] == (set() if arch_list else {(toolchains.SM90.gencode,)})


def test_a_release_has_every_architecture(install_nvcc, monkeypatch):
    install_nvcc("13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("TORCH_FP4_CUDA", "0")
    monkeypatch.setenv("TORCH_FP4_ROCM", "1")
    release.choose_build(cpu_only=False)
    assert names(toolchains.find_toolkit().architectures) == EVERYTHING
    assert toolchains.find_rocm() is None


def test_a_release_refuses_a_toolkit_that_lacks_one(install_nvcc, monkeypatch):
    install_nvcc("12.8")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(toolchains.BuildError, match=r"sm_100f and sm_120f.*12\.9 or later"):
        release.choose_build(cpu_only=False)
