name: model
