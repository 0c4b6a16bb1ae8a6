"""The audit finds the faults that it looks for. `make gpu-audit` runs it on the real kernels."""

import json
import os
import subprocess
import sys

import pytest

from bench.audit import listings
from bench.audit.command import judge, judge_loop
from bench.audit.listings import Instruction
from bench.audit.paths import typical_thread
from lbd_kernels._runtime.cuda import build as cuda_build
from lbd_kernels._runtime.ops import Product, Sweep
from tests.conftest import ROOT, missing

recorders = pytest.importorskip("bench.audit.recorders", exc_type=ImportError)

# Each thread copies 16 bytes.
KERNELS = """
#define KERNEL(name) extern "C" __global__ void name(const float4* x, float4* y, int n)
KERNEL(good) { y[threadIdx.x] = x[threadIdx.x]; }
KERNEL(scalar) {
  for (int i = 0; i < 4; ++i) (&y->x)[threadIdx.x + i * n] = (&x->x)[threadIdx.x + i * n];
}
KERNEL(spilling) {
  float4 v = x[threadIdx.x];
  float table[4] = {v.x, v.y, v.z, v.w};
  asm("ld.f32 %0, [%1];" : "=f"(v.x) : "l"(table + n) : "memory");
  y[threadIdx.x] = v;
}
KERNEL(slow) {
  float4 v = x[threadIdx.x];
#pragma unroll
  for (int i = 0; i < 400; ++i) v.x = v.x * v.x + v.y;
  y[threadIdx.x] = v;
}
"""


def test_planted_faults_in_real_machine_code(tmp_path):
    try:
        nvcc = cuda_build.find_nvcc()
    except cuda_build.BuildError as error:
        missing(str(error))
    (tmp_path / "k.cu").write_text(KERNELS)
    subprocess.run([nvcc, "-arch=sm_80", "-cubin", "k.cu"], cwd=tmp_path, check=True)
    case, rows = Sweep(print, numel=8, read=2, written=2), {}
    for (_, name), kernel in recorders._disassemble(tmp_path / "k.cubin", nvcc.parent).items():
        rows[name] = judge(name, "", case, [recorders.Launch(name, kernel, threads=1)])
    assert {name: [fault.split()[0] for fault in row.faults] for name, row in rows.items()} == {
        "good": [],
        "scalar": ["reaches"],
        "spilling": ["spills"],
        "slow": ["takes"],
    }
    assert (rows["good"].access_bits, rows["scalar"].access_bits) == (128, 32)
    assert rows["slow"].instructions - rows["good"].instructions == pytest.approx(50, abs=0.5)


def test_a_loop_counts_for_each_step_and_a_choice_for_its_longer_side():
    code = [
        Instruction(10),
        Instruction(loads=128),  # The loop's head.
        Instruction(jumps_to=5),
        Instruction(3),
        Instruction(goes_on=False, jumps_to=6),
        Instruction(20),
        Instruction(stores=128),
        Instruction(jumps_to=1),
        Instruction(goes_on=False),
    ]
    assert typical_thread(code, 4, 16, 16) == (10 + 4 * 24 + 1, 128)
    endless = [*code[:7], Instruction(goes_on=False, jumps_to=1)]  # It leaves by a guarded EXIT.
    assert typical_thread(endless, 4, 16, 16) == (10 + 4 * 24, 128)
    last_block = [Instruction(atomic=True), Instruction(50), Instruction(jumps_to=9), code[-1]]
    assert typical_thread([*code[:8], *last_block], 4, 16, 16) == (10 + 4 * 24 + 53, 128)
    with pytest.raises(ValueError, match="No route reads 32 bytes"):
        typical_thread(code, 4, 32, 16)


def test_a_loop_of_products_is_held_to_its_registers_memory_and_budget():
    def faults(target="Triton sm_90", length=20, spilled=0, shared=2**17, product=True):
        loop = [Instruction(product=product), *[Instruction()] * (length - 2)]
        later = [Instruction(product=product), Instruction(jumps_to=length + 3)]
        code = [Instruction(), Instruction(jumps_to=0), Instruction(), *loop]
        kernel = listings.Kernel([*code, Instruction(jumps_to=3), *later], 255, spilled)
        launch = recorders.Launch("keys_kernel", kernel, 128, shared=shared, tile=2)
        found = judge_loop("", target, Product(print, {"keys": 10}), launch).faults
        return [fault.split()[1] for fault in found]

    assert faults() == []
    assert faults(length=21) == ["takes"]
    assert faults(spilled=8) == ["spills"]
    assert faults("Triton sm_80") == faults(shared=2**18) == ["needs"]
    assert faults(product=False) == ["has"]


def test_amds_listing():
    kernel = listings.from_amdgcn(
        """
        s_load_dword s0, s[0:1], 0x0
        .LBB0_1:
        global_load_dwordx4 v[0:3], v[4:5], off
        v_add_f32_e32 v0, v0, v1
        buffer_store_short v0, v4, s[0:3], 0 offen
        s_cbranch_scc1 .LBB0_1
        s_endpgm
        .private_segment_fixed_size: 12
        .vgpr_count: 6
        """
    )
    assert (kernel.registers, kernel.spilled) == (6, 12)
    assert typical_thread(kernel.code, 2, 2, 2) == (6, 16)


def audit(out, *cases, before="", **env):
    code = f"import sys; from bench.__main__ import main; {before}sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "gpu-audit", "--out", out, "--only", *cases]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert "Wrote" in result.stdout, result.stderr
    return result, json.loads((out / "gpu-audit.json").read_text())


@pytest.mark.slow
def test_without_nvcc_it_names_what_it_skipped(tmp_path):
    result, document = audit(tmp_path, "sm_80: dropout, forward, frozen", CUDA_HOME=str(tmp_path))
    assert result.returncode == 0
    assert [row["target"] for row in document["rows"]] == ["Triton sm_80"]
    assert "Skipped CUDA sm_80. The CUDA kernels are built with nvcc" in result.stdout


@pytest.mark.slow
def test_a_fault_fails_the_command(tmp_path):
    tighten = "import bench.audit.command as c; c.PER_BYTE = 1; "
    result, document = audit(tmp_path, "Triton sm_90: dropout, forward, ReLU", before=tighten)
    assert result.returncode == 1
    assert document["faults"][0].endswith("instructions for each element, of 4.")
