name: skew-kl
