name: rft
