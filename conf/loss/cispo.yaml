name: cispo
