"""What each site runs. Recording adds nothing here."""

import nvflare.client as flare
import task

flare.init()
model, data = task.Net(), task.data_of(flare.get_site_name())
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    steps = task.train(model, data)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": steps}))
