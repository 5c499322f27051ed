"""The backends. When both are installed, the first is the default."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_backends(register: Register) -> None:
    register("torch", f"{__name__}.torch.backend:TorchBackend", "PyTorch", requires="torch")
    register("paddle", f"{__name__}.paddle.backend:PaddleBackend", "Paddle", requires="paddle")
