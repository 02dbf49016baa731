name: environment
