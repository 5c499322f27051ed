"""Linear layers through Paddle Inference, the only part of Paddle that has bf16 on a CPU."""

import tempfile
from collections.abc import Callable

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.host import thread_count
from nlpkit.plugins.backends.paddle_import import paddle

# A predictor rearranges its weight again for each new shape, so it only ever sees one.
TILE_ROWS = 128


class PredictorLinear:
    """The product, the bias and the activation as one oneDNN kernel."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: Callable[[Tensor], Tensor]
    ) -> None:
        self._threads = thread_count()
        # Without a bias, the product isn't given to oneDNN.
        bias = weight.new_zeros([weight.shape[0]]) if bias is None else bias
        arrays = {"weight": weight.numpy().T, "bias": bias.numpy()}
        with tempfile.TemporaryDirectory() as folder:
            _save_program(f"{folder}/linear", arrays, activation)
            config = paddle.inference.Config(f"{folder}/linear.json", f"{folder}/linear.pdiparams")
            config.disable_gpu()
            config.disable_glog_info()
            config.enable_onednn()
            config.enable_onednn_bfloat16()
            config.set_cpu_math_library_num_threads(self._threads)
            self._predictor = paddle.inference.create_predictor(config)

    def __call__(self, x: Tensor) -> Tensor:
        spare = -x.shape[0] % TILE_ROWS
        whole = paddle.concat([x, x.new_zeros([spare, x.shape[1]])]) if spare else x
        tiles = paddle.split(whole, whole.shape[0] // TILE_ROWS)
        outputs = [self._predictor.run([tile.contiguous()])[0] for tile in tiles]
        paddle.base.core.set_num_threads(self._threads)  # a predictor leaves it at 1
        outputs[-1] = outputs[-1][: TILE_ROWS - spare]
        return paddle.concat(outputs)


def _save_program(
    path: str, arrays: dict[str, Tensor], activation: Callable[[Tensor], Tensor]
) -> None:
    static, place = paddle.static, paddle.CPUPlace()
    paddle.enable_static()
    try:
        program, scope = static.Program(), static.Scope()
        with static.program_guard(program, static.Program()), static.scope_guard(scope):
            x = static.data("x", [None, len(arrays["weight"])])
            weight, bias = (
                static.create_parameter(array.shape, "float32", name)
                for name, array in arrays.items()
            )
            y = activation(paddle.add(paddle.matmul(x, weight), bias))
            for name, array in arrays.items():
                scope.var(name).get_tensor().set(array, place)
            static.save_inference_model(path, [x], [y], static.Executor(place), program=program)
    finally:
        paddle.disable_static()
