name: on-policy-kd
