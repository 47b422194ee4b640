"""The config keys, weight names and picture sizes of vision towers, which several families may share."""
