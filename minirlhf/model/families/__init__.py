"""One file for each family whose layer is not Mistral's. Its `build` returns the layer for some weights.

`Architecture.layer` names the file. plan/families/ reads each family's config.json, without torch.
"""
