import os
import subprocess
import sys

import mezzo
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

X, Y = torch.ones(4, 3), torch.zeros(4, 2)


def trainer_of(model, **options):
    return mezzo.Trainer(model, functional.mse_loss, optim.SGD(model.parameters(), 0.1), precision="fp32", **options)


def test_what_is_not_followed_is_refused_by_name():
    model = nn.Linear(3, 2)
    for optimizer, word in [
        (optim.RMSprop(model.parameters()), "RMSprop"),
        (optim.AdamW(model.parameters(), amsgrad=True), "amsgrad"),
        (optim.Adam(model.parameters(), maximize=True), "maximize"),
        (optim.SGD(model.parameters(), momentum=0.9, dampening=0.1), "dampening"),
        (optim.SGD(nn.Linear(3, 2).parameters()), "neither the model nor"),
    ]:
        with pytest.raises(ValueError, match=word):
            mezzo.Trainer(model, functional.mse_loss, optimizer)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Odd(nn.Linear):
    def __init__(self, work):
        super().__init__(3, 2)
        self.work = work
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, x):
        return self.work(self, super().forward(x))


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda _, y: Reversal.apply(y), "autograd.Function"),
        (lambda model, y: y + model.seen.add_(y.detach().mean(0)), "changes seen"),
        (lambda _, y: y * y[y > 0].mean(), "NonZero"),
        (lambda _, y: y if y.sum() > 0 else -y, "exporter failed.*`if` on a tensor"),
    ],
)
def test_what_onnx_would_lose_is_refused(work, words):
    with pytest.raises(mezzo.InvalidInput, match=words):
        trainer_of(Odd(work)).step(X, Y)


def test_bad_batches_raise_and_odd_ones_work():
    model = nn.Linear(3, 2)
    trainer = trainer_of(model)
    with pytest.raises(ValueError, match="no step yet"):
        trainer.save("unused")
    trainer.step(X, Y)
    for batch in [(X.numpy(), Y), (X.to("meta"), Y), (X.to_sparse(), Y), (X.cfloat(), Y), ()]:
        with pytest.raises(TypeError):
            trainer.step(*batch)
    for batch in [(torch.ones(4, 5), Y), (X, torch.zeros(3, 2)), (Y,)]:
        with pytest.raises(ValueError, match="exporter failed"):
            trainer.step(*batch)
    for x in [
        torch.ones(3, 4).T,
        torch.ones(13)[1:].view(4, 3),
        torch.ones(3).expand(4, 3),
        X.clone().requires_grad_(),
        (X,),
    ]:
        trainer.step(x, Y)
    trainer.step(X[:1], Y[:1])
    assert trainer.status().steps == 7


def test_changes_to_the_model_are_followed_or_refused():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.0))
    trainer = trainer_of(model)
    trainer.step(X, Y)
    trainer.update_model()
    model[0].weight.data.zero_()
    model[0].bias.data.fill_(2)
    model[0].bias.requires_grad_(False)
    trainer.step(0 * X, Y)
    assert trainer.status().loss == 4
    model[0].bias.requires_grad_(True)
    trainer.step(0 * X, Y)
    assert trainer.status().loss == 4
    trainer.step(0 * X, Y)
    assert trainer.status().loss == pytest.approx(1.8**2)
    model[1].p = 1.0
    trainer.step(X, Y)
    assert trainer.status().loss == 0

    with torch.no_grad():
        model[0].weight.add_(1)
    for call in (lambda: trainer.step(X, Y), trainer.update_model):
        with pytest.raises(ValueError, match="changed while it trained"):
            call()
    trainer.update_model(force=True)
    assert model[0].weight.abs().max() < 0.5
    trainer.step(X, Y)


START = """
import os, signal, sys, threading, torch, mezzo
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
trainer = mezzo.Trainer(model, torch.nn.functional.mse_loss, torch.optim.SGD(model.parameters(), 0.1), precision="fp32")
"""


def output_of(program, *launcher):
    done = subprocess.run([*launcher, sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_forks_threads_and_ctrl_c():
    program = """
data = torch.utils.data.TensorDataset(torch.ones(10, 3), torch.zeros(10, 2))
for epoch in range(2):
    for x, y in torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context="fork"):
        trainer.step(x, y)
if os.fork() == 0:
    try:
        trainer.step(x, y)
    except mezzo.Error:
        sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
other = threading.Thread(target=trainer.step, args=(x, y))
other.start(), other.join()
assert trainer.status().steps == 7
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    while True:
        trainer.step(x, y)
except KeyboardInterrupt:
    trainer.step(x, y)
    trainer.update_model()
    print(model(x).abs().max().item())
"""
    assert float(output_of(START + program)) < 0.2


@pytest.mark.skipif("MPIRUN" not in os.environ, reason="MPIRUN does not name Open MPI's launcher")
def test_ranks_train_as_one():
    program = """
x, y = torch.randn(8, 3), torch.randn(8, 2)
for _ in range(5):
    trainer.step(x[mezzo.rank() :: mezzo.ranks()], y[mezzo.rank() :: mezzo.ranks()])
trainer.update_model()
print(*model.weight.flatten().tolist())
"""
    libraries = os.path.join(os.path.dirname(os.environ["MPIRUN"]), "../lib")
    local = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
    local += " --mca btl self,tcp --mca btl_tcp_if_include lo"
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), libraries]))
    launcher = [os.environ["MPIRUN"], *local.split(), "-x", f"LD_LIBRARY_PATH={path}", "-n", "2"]
    # With a host name for each, NCCL lets ranks share a GPU.
    launcher += ["sh", "-c", 'NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"', "-"]
    alone = [*map(float, output_of(START + program).split())]
    assert [*map(float, output_of(START + program, *launcher).split())] == pytest.approx(alone * 2, abs=1e-6)


@pytest.mark.skipif(
    not os.path.isdir(f"{mezzo.__path__[0]}/../nvidia/cu13"), reason="NVIDIA's wheels are not beside it"
)
@pytest.mark.parametrize("imports", ["mezzo, torch", "torch, mezzo"])
def test_it_opens_the_same_libraries_as_pytorch(imports):
    """With no GPU none is opened, so this follows the run path as the loader would."""
    program = f"""
import {imports}, os, re, subprocess
found = subprocess.run(["objdump", "-p", mezzo._native.__file__], capture_output=True, text=True).stdout
folders = re.search("RUNPATH +(.*)", found)[1].replace("$ORIGIN", os.path.dirname(mezzo.__file__)).split(":")
for name in ["libcudnn.so.9", "libcublasLt.so.13", "libnccl.so.2", "libnvrtc.so.13"]:
    loaded = {{line.split()[-1] for line in open("/proc/self/maps") if line.rstrip().endswith(name)}}
    ours = [os.path.realpath(f"{{folder}}/{{name}}") for folder in folders if os.path.exists(f"{{folder}}/{{name}}")]
    print(bool(ours) and loaded <= set(ours[:1]))
"""
    assert output_of(program).split() == ["True"] * 4
