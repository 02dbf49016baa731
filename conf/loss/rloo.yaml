name: rloo
