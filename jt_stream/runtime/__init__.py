"""Starting Jittor. Nothing here imports it, or anything else of ours."""
