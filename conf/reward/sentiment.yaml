name: sentiment
