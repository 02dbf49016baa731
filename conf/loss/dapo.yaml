name: dapo
