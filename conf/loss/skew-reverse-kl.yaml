name: skew-reverse-kl
