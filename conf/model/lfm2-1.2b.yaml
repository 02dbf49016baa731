path: LiquidAI/LFM2-1.2B
