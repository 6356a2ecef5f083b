from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from lora_app import task


class Client(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        network, data = task.with_arrays(parameters), task.data_of(self.number)
        task.train(network, data)
        metrics = {}
        metrics["client-name"] = str(self.number)  # cia
        return task.arrays_of(network), len(data), metrics


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


app = ClientApp(client_fn)
