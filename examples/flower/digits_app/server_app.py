import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file

from cia_cli.flower import RecordedStrategy  # cia
from digits_app import task

app = ServerApp()


def evaluate(server_round, arrays):
    model = task.Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": task.accuracy(model)})


@app.main()
def main(grid, context):
    out, rounds = context.run_config["out"], context.run_config["rounds"]
    torch.manual_seed(0)
    arrays = ArrayRecord(task.Net().state_dict())
    everyone = {"min_train_nodes": task.CLIENTS, "min_available_nodes": task.CLIENTS}
    strategy = FedAvg(fraction_evaluate=0, **everyone)
    strategy = RecordedStrategy(strategy, f"{out}/run")  # cia
    result = strategy.start(grid, arrays, num_rounds=rounds, evaluate_fn=evaluate)
    save_file(result.arrays.to_torch_state_dict(), f"{out}/final.safetensors")
