"""The ISP as a training loss, in a loop of your own: python isp/isp_loss.py DATASET [STEPS]."""

import sys

import torch

import rgbwfuse

steps = int(sys.argv[2]) if len(sys.argv) > 2 else 200
network = rgbwfuse.build_network("nafnet")
optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
patches = rgbwfuse.PatchDataset(sys.argv[1], length=8 * steps)

for step, batch in enumerate(torch.utils.data.DataLoader(patches, batch_size=8)):
    frames = network(batch["bayer"], batch["white"]), batch["truth"]
    result, truth = (
        rgbwfuse.develop(frame, batch["gains"], batch["ccm"], demosaic="malvar", toe=0.001) for frame in frames
    )
    loss = (result - truth).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: L1 through the ISP {loss.item():.4f}")
