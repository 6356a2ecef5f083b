"""An ordinary NVFlare job in its simulator. The lines marked `# cia` are all that recording adds.

    cd examples/nvflare
    python job.py OUT
    cia audit OUT/run --model task.py:Net --client-column client \\
        --members task.py:training_data --non-members task.py:test_data

The simulator may listen on every interface, so run it where no other machine can reach it.
"""

import sys
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import TransferType
from nvflare.recipe import SimEnv
from task import SITES, Net

from cia_cli.nvflare import RecordingFilter  # cia

if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.save(Net().state_dict(), out / "first.pt")
    recipe = FedAvgRecipe(
        name="digits",
        model=Net(),
        initial_ckpt=str(out / "first.pt"),
        min_clients=len(SITES),
        num_rounds=2,
        train_script="client.py",
        params_transfer_type=TransferType.DIFF,
    )
    recipe.add_server_input_filter(RecordingFilter(out / "run"))  # cia
    recipe.execute(SimEnv(clients=list(SITES), workspace_root=str(out)))
