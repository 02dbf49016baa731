name: length
