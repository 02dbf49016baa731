path: LiquidAI/LFM2-350M
