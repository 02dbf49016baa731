name: adafactor
