import pytest

import metasched as ms
from metasched.cli import doctor


def test_distributions_that_own_one_library_are_named(tmp_path, monkeypatch):
    def install(name, *files):
        (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        for file in files:
            (tmp_path / file).touch()

    everywhere = doctor.distributions
    monkeypatch.setattr(doctor, "distributions", lambda: everywhere(path=[str(tmp_path)]))
    install("nvidia-nccl-cu13", "libnccl.so.2", "__init__.py")
    install("nvidia-cublas", "libcublas.so.13", "__init__.py")
    assert "numpy" in doctor._packages()
    (tmp_path / "nvidia_cublas-1.dist-info/RECORD").write_text("libnccl.so.2,,\n")
    with pytest.raises(ms.TargetError, match="nvidia-cublas and nvidia-nccl-cu13 own the same files"):
        doctor._packages()
