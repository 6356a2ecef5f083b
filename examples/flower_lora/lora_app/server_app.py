from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from cia_cli.flower import RecordedStrategy  # cia
from lora_app import task


def server_fn(context):
    out, rounds = context.run_config["out"], context.run_config["rounds"]

    def evaluate(server_round, arrays, config):
        network = task.with_arrays(arrays)
        save_file(get_peft_model_state_dict(network), f"{out}/final.safetensors")
        return 0.0, {"accuracy": task.accuracy(network)}

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=task.CLIENTS,
        min_available_clients=task.CLIENTS,
        initial_parameters=ndarrays_to_parameters(task.arrays_of(task.model())),
        evaluate_fn=evaluate,
    )
    strategy = RecordedStrategy(strategy, f"{out}/run")  # cia
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


app = ServerApp(server_fn=server_fn)
