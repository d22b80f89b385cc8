module example.com/service

go 1.26.0

// For the version that applockecho requires.
replace github.com/gorm-applock/applock => ../../../..
