name: symmetric-kl
