from gprm_jax.cli import main

main()
