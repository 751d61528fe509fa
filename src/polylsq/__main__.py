from _polylsq_command import main

main()
