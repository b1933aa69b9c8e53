import diffusers
PIPELINE = "FluxPipeline"
LATENT_SCALE, LATENT_SHIFT = 0.3611, 0.1159
def transformer_class():
    return diffusers.FluxTransformer2DModel
