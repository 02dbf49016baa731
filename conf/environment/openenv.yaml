name: openenv
