"""One file for each family whose layer is not Mistral's. Its `build` returns the layer for some weights.

One whose decoder differs outside the layers too has a `build_decoder`, which is called as `Decoder` is.

`Architecture.layer` names the file. plan/families/ reads each family's config.json, without torch.
"""
