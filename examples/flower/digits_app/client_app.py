from flwr.app import (
    ArrayRecord,
    ConfigRecord,  # cia
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp

from digits_app import task

app = ClientApp()


@app.train()
def train(message, context):
    client = context.node_config["partition-id"]
    model, data = task.Net(), task.data_of(client)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train(model, data)
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(data)}),
        "name": ConfigRecord({"client-name": str(client)}),  # cia
    }
    return Message(RecordDict(content), reply_to=message)
