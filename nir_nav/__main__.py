from nir_nav.cli import main

main()
