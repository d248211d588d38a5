description: The same for Japanese
extends: t5_denoising

model:
  name: sonoisa/t5-base-japanese-v1.1
